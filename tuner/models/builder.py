"""The tuner's own store, where it imports, builds and pulls weights, and keeps them."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput, TunerError
from tuner.core.progress import Progress
from tuner.core.quantization import bits
from tuner.models.llama_quantize import find_quantizer, quantize
from tuner.ollama.address import is_loopback
from tuner.ollama.errors import OllamaError
from tuner.ollama.launcher import Launcher
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.model import DEFAULT_REGISTRY, Layer, Model, Name
from tuner.ollama.modelfile import Instruction, write
from tuner.ollama.process import ServerProcess
from tuner.ollama.store import Store
from tuner.ollama.variables import DEVICE_VARIABLES
from tuner.system.cache import cache_dir, changing_cache
from tuner.system.files import discard, link_or_copy, move, require_disk
from tuner.system.processes import run_guarded


def cache_store() -> Store:
    return Store(cache_dir() / "models")


def cached_name(namespace: str, label: str, tag: str) -> Name:
    model = re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:40] or "model"
    return Name(DEFAULT_REGISTRY, namespace, model, tag)


_SOURCE = cached_name("scratch", "source", "latest")


def _uploads(files: Sequence[tuple[str, Path]], keyword: str) -> list[Path]:
    paths = [path for word, path in files if word == keyword]
    wanted = (".json", ".safetensors", ".model")
    inside = [p for path in paths if path.is_dir() for p in path.iterdir() if p.suffix in wanted]
    return [*filter(Path.is_file, paths), *inside]


class ModelBuilder:
    """Its store holds no link to a user's file, because Ollama's `create` would touch it."""

    def __init__(
        self,
        launcher: Launcher,
        scratch: Path,
        progress: Progress,
        deadline: Deadline,
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        """`environment` is that of the user's server."""
        self.scratch = scratch
        self.progress = progress
        self.store = cache_store()
        self._launcher = launcher
        self._deadline = deadline
        self._environment = environment

    def using(self, program: Path) -> "ModelBuilder":
        launcher = LocalLauncher(program)
        return ModelBuilder(
            launcher, self.scratch, self.progress, self._deadline, self._environment
        )

    def imported(self, files: Sequence[tuple[str, Path]], name: Name | None = None) -> Model:
        """What Ollama makes of GGUF files or safetensors folders, each with its keyword."""
        parts = [
            p for _, path in files for p in (sorted(path.iterdir()) if path.is_dir() else [path])
        ]
        stamp = json.dumps([(str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in parts])
        first = files[0][1]
        name = name or cached_name(
            "imported", first.name, hashlib.sha256(stamp.encode()).hexdigest()[:12]
        )
        with self.alone():
            if not self.kept(name):
                self._import(files, name, sum(part.stat().st_size for part in parts))
            return self.store.read(name)

    def alone(self) -> AbstractContextManager[None]:
        """While no other tuner works here."""
        return changing_cache(self.progress, self._deadline)

    def _import(self, files: Sequence[tuple[str, Path]], name: Name, size: int) -> None:
        first = files[0][1]
        # Ollama keeps what it is sent, converts or rewrites that, and then stores the result.
        require_disk(self.store.root, 3 * size, f"Importing {first}")
        self.progress.stage(f"Importing {first.name}")
        with self._server() as server:
            program = self._launcher.executable
            if program is None:  # there is no `ollama create` to run
                server.client.create(str(name), _uploads(files, "FROM"), _uploads(files, "ADAPTER"))
                return
            modelfile = server.home / "Modelfile"
            lines = [write(Instruction(word, str(self._plain(path))))[0] for word, path in files]
            modelfile.write_text("\n".join(lines) + "\n", encoding="utf-8")
            command = [str(program), "create", str(name), "-f", str(modelfile)]
            status, said = run_guarded(command, b"", self._deadline.cap(), env=server.environment)
            self._deadline.cap()
        if status != 0:
            words = said.rpartition("Error:")[2].strip()
            raise BadInput(
                f"Ollama can't import {first}: {words[-300:]}\n"
                "Give --model a GGUF file, or a folder with config.json and safetensors files."
            )

    def built(self, source: Model, kind: str) -> Model | None:
        return self.kept(self._built_name(source, kind))

    def kept(self, name: Name) -> Model | None:
        """None also where Ollama was killed as it wrote the manifest."""
        try:
            return self.store.read(name)
        except BadInput:
            return None

    def build(self, source: Model, kind: str) -> Model:
        with self.alone():
            return self.built(source, kind) or self._build(source, kind)

    def _build(self, source: Model, kind: str) -> Model:
        name = self._built_name(source, kind)
        size = source.weights.size * bits(kind) / bits(source.header.quantization)
        program = self._launcher.executable
        if program and (quantizer := find_quantizer(program)):
            self._build_directly(quantizer, source, kind, size)
        else:
            self._build_on_server(source, kind, size)
        if not self.kept(name):
            raise TunerError(f"Ollama broke off while it built {kind}. Run this again.")
        return self.store.read(name)

    def _build_directly(self, quantizer: Path, source: Model, kind: str, size: float) -> None:
        require_disk(self.store.root, size, f"Building {kind}")
        self.progress.stage(f"Building {kind}")
        file = self.store.blob("unfinished")
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            quantize(quantizer, source.weights.path, file, kind, self._environment, self._deadline)
            weights = Layer.of_file("model", file)
            weights = replace(weights, content=move(file, self.store.blob(weights.digest)))
        finally:
            discard(file)
        self.store.link(self._built_name(source, kind), Model("", source.config, [weights]))

    def _build_on_server(self, source: Model, kind: str, size: float) -> None:
        weights = source.weights
        copy = self.store.blob(weights.digest)
        # Ollama writes the result twice before it drops one copy.
        need = 2 * size + (0 if copy.exists() else weights.size)
        require_disk(self.store.root, need, f"Building {kind}")
        self.progress.stage(f"Building {kind}")
        with self._server() as server:
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(weights.path, copy)
            only_weights = [Layer("model", weights.digest, weights.size, copy)]
            self.store.link(_SOURCE, Model("", source.config, only_weights))
            server.client.quantize(str(_SOURCE), str(self._built_name(source, kind)), kind)

    def pull(self, name: Name, size: int, runner: str) -> Model:
        """Without a `runner`, a Mac would take a list's MLX model."""
        require_disk(self.store.root, size, f"Pulling {name}")
        with (
            self.alone(),
            self._server() as server,
            self.progress.download(str(name), size) as arrived,
        ):
            server.client.pull(str(name), runner, is_loopback(name.host.partition(":")[0]), arrived)
        return self.store.read(name)

    def _plain(self, path: Path) -> Path:
        """Ollama refuses a folder of symbolic links, which is how Hugging Face keeps models."""
        if not path.is_dir() or not any(part.is_symlink() for part in path.iterdir()):
            return path.resolve()
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        for part in filter(Path.is_file, path.iterdir()):
            link_or_copy(part.resolve(), folder / part.name)
        return folder

    def _built_name(self, source: Model, kind: str) -> Name:
        return cached_name("built", source.weights.short_digest, kind)

    @contextmanager
    def _server(self) -> Iterator[ServerProcess]:
        self._sweep()  # a killed tuner may have left half a copy
        try:
            home = self.scratch / "builder"
            with ServerProcess(
                self._launcher, self.store.root, home, self._deadline, self._environment
            ) as server:
                # Even a server that loads nothing starts each GPU that it can see.
                server.start({n: v for n, v in self._environment.items() if n in DEVICE_VARIABLES})
                with server.at_work():
                    yield server
        except OllamaError as failure:
            raise TunerError(f"Ollama said: {failure}") from failure
        finally:
            self._sweep()

    def _sweep(self) -> None:
        """Drop the blobs that no model uses, but not downloads that can be resumed."""
        self.store.remove(_SOURCE)
        for blob in {*self.store.root.glob("blobs/*")} - self.store.blobs_in_use():
            if "-partial" not in blob.name:
                discard(blob)
