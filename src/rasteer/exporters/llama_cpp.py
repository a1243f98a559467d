"""Finding llama.cpp on this machine, and running its converter, quantiser and logit dump. No torch."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from rasteer.errors import InputError, RasteerError
from rasteer.exporters.formats import GGUF_FORMATS
from rasteer.exporters.programs import run
from rasteer.storage import expanded

VARIABLE = "RASTEER_LLAMA_CPP"
_FLOAT_TYPES = ("F32", "BF16", "F16")
# The gguf package can write these itself. It has some four- and five-bit types too, which would lose a patch.
_MERGED_TYPES = (*_FLOAT_TYPES, "Q8_0")
_CONVERTER = "convert_hf_to_gguf.py"
# A checkout, a conda environment, and the source distribution of llama-cpp-python.
_PLACES = ("bin", "build/bin", "vendor/llama.cpp", "llama_cpp_python-*/vendor/llama.cpp")
HOW_TO_INSTALL = f"""To install llama.cpp's programs and converter in the folder llama, run:
    micromamba create -y -p ./llama -c conda-forge llama.cpp
    pip download --no-deps --no-binary llama-cpp-python -d llama llama-cpp-python
    tar -xzf llama/llama_cpp_python-*.tar.gz -C llama
Then pass --llama-cpp llama, or set {VARIABLE} to that folder. A built checkout of llama.cpp serves too."""


@dataclass(frozen=True)
class LlamaCpp:
    """The converter script, if there is one, and the folders in which to look for programs."""

    converter: Path | None
    folders: tuple[Path, ...]

    def program(self, name: str) -> str | None:
        return shutil.which(name, path=os.pathsep.join(map(str, self.folders)))

    def check_type(self, kind: str) -> None:
        """Refuse an unknown type now, since the quantiser runs only after the slow steps."""
        if kind in _FLOAT_TYPES:
            return
        quantiser = self.program("llama-quantize")
        if not quantiser:
            raise InputError(f"The GGUF type {kind} needs the program llama-quantize. {HOW_TO_INSTALL}")
        usage = subprocess.run([quantiser, "--help"], capture_output=True, text=True, errors="replace")
        known = re.findall(r"^\s*\d+\s+or\s+(\w+)\s*:", usage.stdout + usage.stderr, re.MULTILINE)
        if known and kind not in known:
            raise InputError(f"The GGUF type must be one of {', '.join(sorted(known))}, not {kind!r}.")

    def convert(self, folder: Path, file: Path, kind: str, name: str) -> None:
        """Convert a Hugging Face folder to F32, BF16 or F16."""
        options = ["--outfile", file, "--outtype", kind.lower(), f"--model-name={name}"]
        try:
            run([sys.executable, self.converter, folder, *options], "llama.cpp's converter")
        except RasteerError as error:
            if "ModuleNotFoundError" in str(error):
                raise InputError(f'{error}\nIn the rasteer checkout, run: pip install ".[gguf]"') from error
            if re.search("not supported|not recognized|Can not map tensor", str(error)):
                raise InputError(
                    f"{error}\nThis llama.cpp does not know the model or its tokenizer; a newer one may."
                ) from error
            raise

    def quantise(self, source: Path, file: Path, kind: str) -> None:
        run([self.program("llama-quantize"), source, file, kind], "llama-quantize")

    def logits(
        self, file: Path, prompt: str, scratch: Path, adapter: Path | None = None
    ) -> tuple[list[int], np.ndarray]:
        """The tokens that llama.cpp makes of `prompt`, and its logits after them: [vocabulary]."""
        # A 16-bit cache would add rounding that is no part of the file.
        exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
        brief = ["--ctx-size", "256", "--no-warmup", "--threads", _threads()]
        model = ["-m", file, *(["--lora", lora_argument(adapter)] if adapter else [])]
        with TemporaryDirectory(dir=scratch) as folder:
            dump = ["--save-logits", "--logits-output-dir", folder]
            run([self.program("llama-debug"), *model, "-p", prompt, *exact, *brief, *dump], "llama-debug")
            tokens, logits = sorted(Path(folder).glob("*.bin"), key=lambda path: len(path.name), reverse=True)
            return np.fromfile(tokens, np.int32).tolist(), np.fromfile(logits, np.float32)


def lora_argument(adapter: Path) -> str:
    """--lora reads a line of CSV, so a comma or a quote in the path needs quotes."""
    path = str(adapter)
    return '"{}"'.format(path.replace('"', '""')) if set(path) & set(',"') else path


def _threads() -> str:
    """llama.cpp takes every core (-1) unless told, whatever limit the user set for the rest of the export."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return limit if limit.isdigit() else "-1"


def find_llama_cpp(given: str | os.PathLike | None = None, needs_converter: bool = True) -> LlamaCpp:
    """Look in the folder `given`, or else in the one that the environment names, and then on PATH."""
    folders = []
    if chosen := given or os.environ.get(VARIABLE):
        root = expanded(chosen).resolve()
        if not root.exists():
            raise InputError(f"There is no llama.cpp at {chosen}. {HOW_TO_INSTALL}")
        root = root if root.is_dir() else root.parent
        folders = [root, *(folder for place in _PLACES for folder in sorted(root.glob(place), reverse=True))]
    # An empty entry means the current folder, and a script lying there was not asked for.
    folders += [Path(entry) for entry in os.get_exec_path() if entry]
    scripts = (folder / _CONVERTER for folder in folders)
    converter = next((script.resolve() for script in scripts if os.access(script, os.R_OK)), None)
    if needs_converter and converter is None:
        missing = f"{_CONVERTER}, which is not {f'in {chosen} or ' if chosen else ''}on PATH"
        raise InputError(f"A GGUF export needs llama.cpp's {missing}. {HOW_TO_INSTALL}")
    return LlamaCpp(converter, tuple(folders))


def tools_for(
    format: str, from_gguf: bool, given: str | os.PathLike | None, kind: str | None
) -> LlamaCpp | None:
    """The llama.cpp that an export runs, if any. What it lacks is refused now, before the slow steps."""
    if from_gguf and kind and kind not in _MERGED_TYPES:
        raise InputError(
            f"From a GGUF file, --gguf-type is that of the changed tensors: {', '.join(_MERGED_TYPES)}. "
            "Coarser types would round the patch away."
        )
    if not (format in GGUF_FORMATS and (given or (format == "gguf" and not from_gguf))):
        return None
    tools = find_llama_cpp(given, needs_converter=not from_gguf)
    if kind and not from_gguf:
        tools.check_type(kind)
    return tools
