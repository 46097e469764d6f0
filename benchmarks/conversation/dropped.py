"""A chat that loses old messages, on Ollama's defaults: `tune` beside the chat's own timer."""

import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean

import click
import ollama

from benchmarks.conversation.__main__ import tune
from benchmarks.demo.independent import serving, unload
from benchmarks.record import recording
from tests.support import real

TURNS = 12
TOWNS = [
    "Oslo",
    "Lisbon",
    "Nairobi",
    "Lima",
    "Kyoto",
    "Dublin",
    "Cairo",
    "Quito",
    "Perth",
    "Riga",
    "Turin",
    "Accra",
]


def note(turn: int) -> str:
    draw = random.Random(turn)
    lines = (
        f"Van {draw.randrange(10, 99)} took {draw.randrange(2, 40)} parcels to "
        f"{draw.choice(TOWNS)} on day {draw.randrange(1, 29)}."
        for _ in range(8)
    )
    return f"Report from {TOWNS[turn]}: {' '.join(lines)} Sum this up in one sentence."


@dataclass(frozen=True)
class Chat:
    kept_turns: int  # With 0, the application keeps them all.
    context: int

    def run(self, client: ollama.Client) -> tuple[list[float], list[str]]:
        options = {"temperature": 0, "num_predict": 16}
        options |= {"num_ctx": self.context} if self.context else {}
        client.generate("model", "Hello", options=options | {"num_predict": 2})
        history, seconds = [], []
        for turn in range(TURNS):
            history.append({"role": "user", "content": note(turn)})
            sent = history[-2 * self.kept_turns - 1 :] if self.kept_turns else history
            messages = [{"role": "system", "content": "You help a depot."}, *sent]
            started = time.perf_counter()
            answer = client.chat("model", messages, options=options).message.content
            seconds.append(time.perf_counter() - started)
            history.append({"role": "assistant", "content": answer})
        return seconds, [each["content"] for each in history[1::2]]


@click.command(
    help=f"{__doc__} TUNER_TEST_OLLAMA chooses the program. OPTIONS are those of `tune`."
)
@click.argument("gguf", type=click.Path(exists=True, path_type=Path))
@click.argument("options", nargs=-1)
@click.option("--kept-turns", default=0, help="The application keeps only these many.")
@click.option("--context", default=0, help="The application sends this as num_ctx.")
@click.option("--rounds", default=3, show_default=True)
def main(gguf: Path, options: tuple[str, ...], kept_turns: int, context: int, rounds: int) -> None:
    chat, program = Chat(kept_turns, context), real.program()
    with tempfile.TemporaryDirectory() as name:
        modelfile, file, out = (Path(name, each) for each in ("Modelfile", "calls.jsonl", "out"))
        modelfile.write_text(f'FROM "{gguf.absolute()}"\n')
        with serving(program, modelfile, {}, Path(name, "before")) as before:
            with recording(str(before._client.base_url), file) as url:
                chat.run(ollama.Client(url, trust_env=False))
            file.write_text("".join(file.read_text().splitlines(keepends=True)[1:]))
            unload(before)
            started = time.perf_counter()
            call = "--model", modelfile, "--prompt-file", file, "--ollama", program, "--out", out
            result = tune(*call, *options, cwd=name)
            click.echo(f"{result['verdict']} in {time.perf_counter() - started:.0f} s")
            for key in ("speedup", "changes", "answers", "offers", "refused"):
                click.echo(f"{key}: {result[key]}")
            click.echo(f"drift: {result['winner']['drift']}")
            tuned = dict(line.split("=", 1) for line in (out / "ollama.env").read_text().split())
            with serving(program, out / "Modelfile", tuned, Path(name, "after")) as after:
                runs = {before: [], after: []}
                for _ in range(rounds):
                    for side in random.sample(list(runs), 2):
                        runs[side].append(chat.run(side))
                        unload(side)
    pairs = list(zip(runs[before], runs[after], strict=True))
    for what, start in {"All turns": 0, "The later half": TURNS // 2}.items():
        ratio = geometric_mean(fmean(a[start:]) / fmean(b[start:]) for (a, _), (b, _) in pairs)
        click.echo(f"{what}, by the chat's own timer: {ratio:.2f}×")
    (_, old), (_, new) = pairs[0]
    click.echo(f"{sum(map(str.__eq__, old, new))} of {TURNS} answers are the same")


if __name__ == "__main__":
    main()
