"""The stand-in's log lines. tests/recorded has the real ones that they follow."""

import time

MIB = 2**20


def slog(source, message, rest="", level="INFO"):
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
    message = f'"{message}"' if " " in message else message
    return f"time={stamp} level={level} source={source} msg={message} {rest}".rstrip()


def _size(size):
    return f'"{size / 2**30:.1f} GiB"' if size >= 2**30 else f'"{size / MIB:.1f} MiB"'


def _ids(device):
    """From 0.30 the id is only the card's place among the visible ones."""
    return f"id={device.label.removeprefix(device.card.library)} filter_id={device.selector}"


def startup(ollama, address, devices):
    machine, context = ollama.machine, ollama.context
    settings = " ".join(f"{k}:{v}" for k, v in sorted(ollama.variables.items()) if "OLLAMA_" in k)
    yield slog("routes.go:1802", "server config", f'env="map[{settings}]"')
    yield slog("routes.go:1864", f"Listening on {address} (version {ollama.version})")
    for device in sorted(devices, key=lambda device: -device.free):
        card = device.card
        ids = _ids(device) if ollama.new else f'id={card.uuid} filter_id=""'
        yield slog(
            "types.go:42",
            "inference compute",
            f"{ids} library={card.library} compute=8.9 name={device.label} "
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


def launch(runner, stored):
    if stored.runner == "mlx":
        rest = f"model={stored.name} port=41201"
        return [slog("client.go:389", "starting mlx runner subprocess", rest)]
    return (_launch_new if runner.new else _launch_old)(runner, stored.blob)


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
        device, chosen = runner.devices[0], options.get("main_gpu")
        card = device.card
        which = "" if chosen is None else f"requested_main_gpu={chosen} "
        yield slog(
            "sched.go:995",
            f"selecting {'requested ' * bool(which)}single GPU for llama-server model",
            f"{which}main_gpu=0 {_ids(device)} library={card.library} name={device.label} "
            f'description="{card.name}" integrated=false '
            + (f"predicted={_size(runner.predicted())} " * (not which))
            + f"available={_size(device.free)}",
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
    counts = f"n_threads = {threads} (n_threads_batch = {threads}) / {cores}"
    yield f"cmn  common_param: system_info: {counts} | CPU :"
    yield from _margins(runner) if runner.split == "layer" else ()
    for name, device in _renumbered(runner) * (runner.cpu_experts and not runner.experts_by_hand):
        overflowing, used = (
            sum(n < runner.cpu_experts for n in device.layers),
            runner.buffers(device),
        )
        yield (
            f"common_params_fit_impl:   - {name} ({device.card.name}): {len(device.layers):2} "
            f"layers ({overflowing:2} overflowing), {used // MIB:6} MiB used, "
            f"{(device.free - used) // MIB:6} MiB free"
        )


def _margins(runner):
    who, margin = "common_params_fit_impl:", runner.margin // MIB
    for number, (device, size) in enumerate(runner.projected):
        left = (device.free - size) // MIB
        if len(runner.projected) > 1:
            yield (
                f"{who}   - {device.card.library}{number} ({device.card.name}): "
                f"{device.card.mib:6} total, {size // MIB:6} used, "
                f"{left:6} free vs. target of {margin:6}"
            )
        elif left >= margin:
            kept = f"{left} >= {margin} MiB of free device memory"
            yield f"{who} will leave {kept}, no changes needed"
        else:
            yield (
                f"{who} cannot meet free memory target of {margin} MiB, need to reduce device "
                f"memory by {margin - left} MiB"
            )


def drafted(runner, tokens):
    if accepted := round(tokens * runner.accepted_share()):
        yield (
            f"slot print_timing: id  0 | task 0 | draft acceptance = {accepted / tokens:.5f} "
            f"({accepted:5} accepted / {tokens:5} generated), mean len =  2.00"
        )


def loaded(runner, stored, seconds):
    if stored.runner == "mlx":
        yield slog("client.go:106", "mlx runner is ready", "port=41201")
        return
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
    if runner.samples_on_gpu:
        yield "llama_context: setting backend sampler for seq_id 0 (n = 10)"
    if runner.draft_file:
        yield f"common_speculative_init_result: loading draft model '{runner.draft_file}'"
    if runner.draft_file or runner.drafted:
        limits = f"n_max={runner.draft_depth}, n_min=0, p_min={runner.draft_cutoff:f}"
        yield f"spec common_specu: - {limits}"
    if runner.new and (kind := "draft-mtp" if runner.drafted else runner.ngram) != "none":
        yield f"spec common_specu: adding speculative implementation '{kind}'"
    elif runner.new:
        yield "spec common_specu: no implementations specified for speculative decoding"
    if runner.new:
        yield "srv    load_model: prompt cache is enabled, size limit: 8192 MiB"
        yield "srv    load_model: context checkpoints enabled, max = 32, min spacing = 8192"
    what = "llama-server" if runner.new else "llama runner"
    yield slog("server.go:1432", f"{what} started in {seconds:.2f} seconds")


def _renumbered(runner):
    """A runner sees only the devices that it is given, and numbers them anew."""
    return [(f"{device.card.library}{n}", device) for n, device in enumerate(runner.devices)]


def _llama_cpp(runner):
    model, named = runner.model, _renumbered(runner)
    who = "llama_prepare_model_devices" if runner.new else "llama_model_load_from_file_impl"
    if runner.split == "tensor":
        yield f"{who}: creating a Meta device for tensor parallelism from {len(named)} devices:"
        free = sum(device.free for device in runner.devices) // MIB
        yield f"{who}: using device Meta() (Meta()) (unknown id) - {free} MiB free"
        named = [("Meta()", named[0][1])]
    for name, device in named * (runner.split != "tensor"):
        yield (
            f"{who}: using device {name} ({device.card.name}) "
            f"(0000:{device.index + 1:02x}:00.0) - {device.free // MIB} MiB free"
        )
    mode = f"mmap = {str(runner.mmap).lower()}"
    mode = f"load_mode = {'mmap' if runner.mmap else 'none'}" if runner.new else mode
    yield f"load_tensors: loading model tensors, this can take a while... ({mode})"
    if named:
        yield f"load_tensors: offloaded {runner.offloaded}/{model.blocks + 1} layers to GPU"

    def buffer(who, name, what, size):
        width = 12 if what == "model" else 10
        return f"{who}: {name:>{width}} {what} buffer size = {size / MIB:8.2f} MiB"

    host = "CPU_Mapped" if runner.mmap else "CPU"
    yield buffer("load_tensors", host, "model", runner.host_weights())
    for name, device in named:
        yield buffer("load_tensors", name, "model", runner.weights(device))
    width = 21 if runner.new else 13
    yield f"llama_context: {'n_ctx':{width}} = {runner.cells}"
    yield f"llama_context: {'n_batch':{width}} = {runner.batch}"
    flash = {None: "auto", True: "enabled", False: "disabled"}[runner.flash_asked]
    yield f"llama_context: {'flash_attn':{width}} = {flash}"
    if runner.host_cache() > MIB:
        yield buffer("llama_kv_cache", "CPU", "KV", runner.host_cache())
    for name, device in named:
        yield buffer("llama_kv_cache", name, "KV", runner.cache(device))
    size, kind, slots = runner.layer_cache() * model.blocks / MIB, runner.cache_type, runner.slots
    half = f"({kind}): {size / 2:7.2f} MiB"
    yield (
        f"llama_kv_cache: size = {size:7.2f} MiB ({runner.cells // slots:6} cells, "
        f"{model.blocks:3} layers, {slots:2}/{slots} seqs), K {half}, V {half}"
    )
    who = "sched_reserve" if runner.new else "llama_context"
    if runner.flash_asked is None and runner.new:
        yield "resolve_fused_ops: Flash Attention enabled"
    elif runner.flash_asked is None:
        yield f"{who}: Flash Attention was auto, set to enabled"
    for name, device in named or [("CPU", None)]:
        yield buffer(who, name, "compute", runner.compute(device))
