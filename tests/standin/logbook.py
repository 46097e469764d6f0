"""The stand-in's log lines. tests/standin/recorded has the real ones that they follow."""

import time

MIB = 2**20


def slog(source, message, rest="", level="INFO"):
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
    message = f'"{message}"' if " " in message else message
    return f"time={stamp} level={level} source={source} msg={message} {rest}".rstrip()


def _size(size):
    return f'"{size / 2**30:.1f} GiB"' if size >= 2**30 else f'"{size / MIB:.1f} MiB"'


def startup(version, address, variables, machine, devices, context):
    settings = " ".join(f"{k}:{v}" for k, v in sorted(variables.items()) if "OLLAMA_" in k)
    yield slog("routes.go:1802", "server config", f'env="map[{settings}]"')
    yield slog("routes.go:1864", f"Listening on {address} (version {version})")
    for device in sorted(devices, key=lambda device: -device.free):
        card = device.card
        yield slog(
            "types.go:42",
            "inference compute",
            f'id={card.uuid} filter_id="" library={card.library} compute=8.9 name={device.label} '
            f'description="{card.name}" libdirs=ollama driver=13.0 '
            f"pci_id=0000:{device.index + 1:02x}:00.0 type=discrete "
            f"total={_size(card.mib * MIB)} available={_size(device.free)}",
        )
    if not devices:
        size = _size(machine.memory_gib * 2**30)
        yield slog(
            "types.go:60",
            "inference compute",
            'id=cpu library=cpu compute="" name=cpu description=cpu libdirs=ollama driver="" '
            f'pci_id="" type="" total={size} available={size}',
        )
    total = _size(sum(device.card.mib for device in devices) * MIB)
    rest = f"total_vram={total} default_num_ctx={context}"
    yield slog("routes.go:1914", "vram-based default context", rest)


def launch(runner, blob):
    return _launch_new(runner, blob) if runner.new else _launch_old(runner, blob)


def _launch_old(runner, blob):
    engine = " --ollama-engine" if runner.own_engine else ""
    command = f'cmd="ollama runner{engine} --model {blob} --port 41201"'
    yield slog("server.go:433", "starting runner", command)
    if runner.cache_asked not in ("", runner.cache_type):
        message = "OLLAMA_FLASH_ATTENTION must be enabled to use a quantized OLLAMA_KV_CACHE_TYPE"
        yield slog("server.go:257", message, f"type={runner.cache_asked}", "WARN")
    placed = " ".join(
        f"ID:{d.card.uuid} Layers:{len(d.layers)}({d.layers[0]}..{d.layers[-1]})"
        for d in runner.devices
    )
    flash = "Enabled" if runner.flash else "Disabled"
    flash = "Auto" if runner.flash_asked is None and not runner.own_engine else flash
    yield slog(
        "runner.go:895",
        "load",
        f'request="{{Operation:commit LoraPath:[] Parallel:{runner.slots} BatchSize:{runner.batch} '
        f"FlashAttention:{flash} KvSize:{runner.context * runner.slots} "
        f"KvCacheType:{runner.cache_type * (runner.cache_type == runner.cache_asked)} "
        f"NumThreads:{runner.options.get('num_thread') or runner.machine.cores} "
        f"GPULayers:{runner.offloaded or ''}[{placed}] MultiUserCache:false ProjectorPath: "
        f'MainGPU:0 UseMmap:{str(runner.mmap).lower()}}}"',
    )


def _launch_new(runner, blob):
    options = runner.options
    if runner.alone:
        card, chosen = runner.devices[0].card, options.get("main_gpu")
        which = "" if chosen is None else f"requested_main_gpu={chosen} "
        yield slog(
            "sched.go:995",
            f"selecting {'requested ' * bool(which)}single GPU for llama-server model",
            f'{which}main_gpu=0 id={card.uuid} library={card.library} description="{card.name}"',
        )
    flags = [
        f"--model {blob} --port 41201 --host 127.0.0.1 --no-webui --offline",
        f"-c {runner.context * runner.slots} -np {runner.slots}",
        "--log-verbosity 4 --no-log-prefix --no-log-timestamps",
        runner.drafted and f"--spec-type draft-mtp --spec-draft-n-max {runner.drafted}",
        not runner.mmap and "--load-mode none",
        runner.cache_asked
        and f"--cache-type-k {runner.cache_type} --cache-type-v {runner.cache_type}",
        f"--flash-attn { {None: 'auto', True: 'on', False: 'off'}[runner.flash_asked] }",
        f"-b {runner.batch} -ub {runner.batch}",
        options.get("num_gpu", -1) >= 0 and f"-ngl {options['num_gpu']}",
        options.get("num_thread") and f"-t {options['num_thread']}",
        runner.alone and "--split-mode none --main-gpu 0",
    ]
    command = f'cmd="llama-server {" ".join(filter(None, flags))}"'
    yield slog("llama_server.go:433", "starting llama-server", command)
    threads, cores = options.get("num_thread") or runner.machine.cores, runner.machine.cores
    yield f"system_info: n_threads = {threads} (n_threads_batch = {threads}) / {cores} | CPU :"
    yield "common_init_result: fitting params to device memory ..."
    yield from _llama_cpp(runner, trial=True)


def loaded(runner, seconds):
    if runner.own_engine:
        sizes = {"model weights": runner.weights, "kv cache": runner.cache}
        for what, size in (sizes | {"compute graph": runner.compute}).items():
            for device in runner.devices:
                yield slog(
                    "device.go:240", what, f"device={device.label} size={_size(size(device))}"
                )
        yield slog(
            "device.go:245", "model weights", f"device=CPU size={_size(runner.host_weights())}"
        )
        counts = f"{runner.offloaded}/{runner.model.blocks + 1}"
        yield slog("ggml.go:502", f"offloaded {counts} layers to GPU")
    else:
        yield from _llama_cpp(runner)
    if runner.new and (kind := "draft-mtp" if runner.drafted else runner.ngram) != "none":
        yield f"common_speculative_init: adding speculative implementation '{kind}'"
    elif runner.new:
        yield "common_speculative_init: no implementations specified for speculative decoding"
    what = "llama-server" if runner.new else "llama runner"
    yield slog("server.go:1432", f"{what} started in {seconds:.2f} seconds")


def _llama_cpp(runner, trial=False):
    """llama-server first loads in pretence, to see what fits."""
    model, real = runner.model, not trial
    # A runner sees only the devices that it is given, and numbers them anew.
    named = [(f"{d.label.rstrip('0123456789')}{n}", d) for n, d in enumerate(runner.devices)]
    for name, device in named:
        yield (
            f"llama_model_load_from_file_impl: using device {name} ({device.card.name}) "
            f"(0000:{device.index + 1:02x}:00.0) - {device.free // MIB} MiB free"
        )
    if runner.split == "tensor":
        yield (
            "llama_prepare_model_devices: creating a Meta device for tensor parallelism from "
            f"{len(named)} devices:"
        )
        named = [("Meta()", named[0][1])]
    mapped = str(runner.mmap and real).lower() + ", direct_io = false" * runner.new
    yield f"load_tensors: loading model tensors, this can take a while... (mmap = {mapped})"
    if named:
        yield f"load_tensors: offloaded {runner.offloaded}/{model.blocks + 1} layers to GPU"

    def buffer(who, name, what, size):
        width = 12 if what == "model" else 10
        return f"{who}: {name:>{width}} {what} buffer size = {size / MIB:8.2f} MiB"

    host = "CPU_Mapped" if runner.mmap and real else "CPU"
    yield buffer("load_tensors", host, "model", runner.host_weights() * real)
    for name, device in named:
        suffix = "_Split" * (runner.split == "row")
        yield buffer("load_tensors", name + suffix, "model", runner.weights(device) * real)
    yield f"llama_context: n_ctx         = {runner.cells}"
    yield f"llama_context: n_batch       = {runner.batch}"
    flash = {None: "auto", True: "enabled", False: "disabled"}[runner.flash_asked]
    yield f"llama_context: flash_attn    = {flash}"
    if runner.host_cache() > MIB:
        yield buffer("llama_kv_cache", "CPU", "KV", runner.host_cache() * real)
    for name, device in named:
        yield buffer("llama_kv_cache", name, "KV", runner.cache(device) * real)
    size, kind, slots = runner.layer_cache() * model.blocks / MIB, runner.cache_type, runner.slots
    half = f"({kind}): {size / 2:7.2f} MiB"
    yield (
        f"llama_kv_cache: size = {size:7.2f} MiB ({runner.cells // slots:6} cells, "
        f"{model.blocks:3} layers, {slots:2}/{slots} seqs), K {half}, V {half}"
    )
    who = "sched_reserve" if runner.new else "llama_context"
    if runner.flash_asked is None:
        yield f"{who}: Flash Attention was auto, set to enabled"
    for name, device in named or [("CPU", None)]:
        yield buffer(who, name, "compute", runner.compute(device))
