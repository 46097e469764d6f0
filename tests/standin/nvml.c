/* A stand-in libnvidia-ml.so.1, for the real Python binding to load.
 *
 * The folder $STANDIN_GPUS holds `cards`, with lines of "UUID MIB TAKEN_MIB FLAGS NAME", and a
 * file for each process, named by its id, with lines of "CARD MIB PERCENT WATTS THROTTLE_BITS".
 */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, BAD_ARGUMENT = 2, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7 };
enum { HAS_MIG = 1, IS_SLICE = 2, NO_READINGS = 4 }; /* slices follow their card */
enum { MOST = 32 };
typedef unsigned long long u64;
typedef struct { char uuid[96], name[96]; u64 mib, taken; int flags; } Card;
typedef struct { unsigned pid, percent, watts; u64 mib, throttle; } Use;
typedef struct { unsigned pid; u64 bytes; unsigned instance, compute; } Process;
typedef struct { unsigned pid; u64 time; unsigned sm, memory, encoder, decoder; } Sample;

static Card cards[MOST];
static int count;

static FILE *open_in_folder(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("STANDIN_GPUS"), name);
    return fopen(path, "r");
}

static unsigned uses(Card *card, Use *found, Use *sum) {
    unsigned n = 0;
    DIR *folder = opendir(getenv("STANDIN_GPUS"));
    memset(sum, 0, sizeof *sum);
    for (struct dirent *entry; (entry = readdir(folder));) {
        Use use = {.pid = atoi(entry->d_name)};
        FILE *file = use.pid && !kill(use.pid, 0) ? open_in_folder(entry->d_name) : NULL;
        int index;
        while (file && fscanf(file, "%d %llu %u %u %llu", &index, &use.mib, &use.percent,
                              &use.watts, &use.throttle) == 5) {
            if (index != card - cards || n == MOST) continue;
            found[n++] = use;
            sum->mib += use.mib, sum->percent += use.percent;
            sum->watts += use.watts, sum->throttle |= use.throttle;
        }
        if (file) fclose(file);
    }
    closedir(folder);
    return n;
}

#define READ(card, lacking)                          \
    if ((card)->flags & (lacking)) return UNSUPPORTED; \
    Use each[MOST], sum;                             \
    unsigned n = uses(card, each, &sum);             \
    (void)n

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = open_in_folder("cards");
    Card *c = cards;
    while (fscanf(file, "%95s %llu %llu %d %95[^\n]", c->uuid, &c->mib, &c->taken, &c->flags,
                  c->name) == 5)
        c++;
    count = c - cards;
    return fclose(file);
}

int nvmlDeviceGetCount_v2(unsigned *out) {
    *out = 0;
    for (int i = 0; i < count; i++) *out += !(cards[i].flags & IS_SLICE);
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **out) {
    for (*out = cards; *out < cards + count; ++*out)
        if (!((*out)->flags & IS_SLICE) && !index--) return OK;
    return BAD_ARGUMENT;
}

/* The first card is at 0000:01:00.0, and so on. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, Card **out) {
    unsigned number;
    if (sscanf(bus, "%*x:%x", &number) != 1) return BAD_ARGUMENT;
    return nvmlDeviceGetHandleByIndex_v2(number - 1, out) ? NOT_FOUND : OK;
}

int nvmlDeviceGetIndex(Card *card, unsigned *out) {
    *out = 0;
    for (Card *c = cards; c < card; c++) *out += !(c->flags & IS_SLICE);
    return OK;
}

int nvmlDeviceGetMigMode(Card *card, unsigned *now, unsigned *pending) {
    *now = *pending = 1;
    return card->flags & HAS_MIG ? OK : UNSUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Card *card, unsigned *out) { return *out = 7, OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(Card *card, unsigned index, Card **out) {
    for (*out = card + 1; *out < cards + count && (*out)->flags & IS_SLICE; ++*out)
        if (!index--) return OK;
    return NOT_FOUND;
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) { return strcpy(out, "580.0"), OK; }
int nvmlDeviceGetUUID(Card *card, char *out, unsigned size) { return strcpy(out, card->uuid), OK; }
int nvmlDeviceGetName(Card *card, char *out, unsigned size) { return strcpy(out, card->name), OK; }

int nvmlDeviceGetMemoryInfo(Card *card, u64 out[3]) {
    READ(card, NO_READINGS);
    out[0] = card->mib << 20, out[2] = (card->taken + sum.mib) << 20, out[1] = out[0] - out[2];
    return OK;
}

int nvmlDeviceGetUtilizationRates(Card *card, unsigned out[2]) {
    READ(card, NO_READINGS | IS_SLICE);
    return out[0] = out[1] = sum.percent, OK;
}

int nvmlDeviceGetPowerUsage(Card *card, unsigned *out) {
    READ(card, NO_READINGS | IS_SLICE);
    return *out = (20 + sum.watts) * 1000, OK;
}

/* As in drivers before 535, which lack the newer name of this function. */
int nvmlDeviceGetCurrentClocksThrottleReasons(Card *card, u64 *out) {
    READ(card, NO_READINGS | IS_SLICE);
    return *out = sum.throttle, OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Card *card, unsigned *room, Process *out) {
    READ(card, NO_READINGS);
    if (n > *room) return *room = n, TOO_SMALL;
    for (*room = 0; *room < n; ++*room)
        out[*room] = (Process){each[*room].pid, each[*room].mib << 20};
    return OK;
}

int nvmlDeviceGetProcessUtilization(Card *card, Sample *out, unsigned *room, u64 since) {
    READ(card, NO_READINGS | IS_SLICE);
    if (!n) return NOT_FOUND;
    if (n > *room) return *room = n, TOO_SMALL;
    for (*room = 0; *room < n; ++*room)
        out[*room] = (Sample){each[*room].pid, since, each[*room].percent};
    return OK;
}
