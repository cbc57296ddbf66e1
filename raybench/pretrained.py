"""Finds, checks and loads a Hugging Face model's files, for the trained models and BERTScore alike.

The files may be anybody's, and must run no code. Weights are read from safetensors where the model has any, and
otherwise from `pytorch_model.bin` by PyTorch's weights-only loader. transformers is always given a folder, because
for a name with only `.bin` weights it asks a hosted service to convert them, and downloads the result as well.

A model's `name` is a folder, a name on the hub, or such a name and a revision, as in `google-t5/t5-small@df1b051`.
"""

import json
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from raybench.errors import BadInput, first_line

CONFIG = "config.json"
_INDEX_SUFFIX = ".index.json"  # of a file that lists the shards of a large model's weights
# In the order in which transformers prefers them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SETTINGS = (CONFIG, "tokenizer_config.json", "model.safetensors.index.json", "pytorch_model.bin.index.json")

_copies: dict[str, Callable[[], str]] = {}


class UnusableModel(BadInput):
    """A model's files are damaged, or would run code."""


def use_copies(copies: Mapping[str, Callable[[], str]]) -> None:
    """Makes this process read these hub models from local copies. Each function fetches one and returns its folder."""
    _copies.clear()
    _copies.update(copies)


def location(name: str) -> str:
    """Returns the folder of a model's copy, if this process uses one, and otherwise the name."""
    return _copies[name]() if name in _copies else name


def _on_hub(name: str) -> tuple[str, str | None]:
    """Returns a hub model's repository, and its revision if it is pinned."""
    repository, _, revision = name.partition("@")
    return repository, revision or None


def cached_folder(name: str) -> Path | None:
    """Returns the folder that holds a model on this machine, if there is one. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name)
    repository, revision = _on_hub(name)
    config = try_to_load_from_cache(repository, CONFIG, revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def weights_files(folder: Path) -> list[Path]:
    """Returns the files of a model's folder from which its weights are read."""
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def check(name: str) -> Path:
    """Checks a model's settings before any library reads them, and returns their folder. No weights are downloaded.

    `name` is a folder or a name on the hub. If it is neither, this raises OSError, as transformers does.
    """
    from transformers.utils.hub import cached_file

    if name and Path(name).is_dir():
        folder = Path(name)
    else:
        repository, revision = _on_hub(name)
        try:
            config = cached_file(repository, CONFIG, revision=revision)
            if config is None:
                raise OSError(f"{name} has no {CONFIG}")
        except OSError as error:
            if not revision:
                raise
            remedy = "Check this name, and that model.revision is a commit's whole hash, a tag or a branch"
            raise UnusableModel(
                f"can't get revision {revision} of {repository} ({first_line(error)}). {remedy}."
            ) from None
        folder = Path(config).parent
        _download(name, folder, "tokenizer_config.json")
    _refuse_problems(name, folder)
    return folder


def load_config(name: str) -> Any:
    """Checks a model, and returns its config of transformers."""
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(str(check(name)), trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    """Checks a model, and returns its tokenizer. Raises UnusableModel if the files are damaged or missing."""
    from transformers import AutoTokenizer

    folder = check(name)
    is_local = Path(name).is_dir()
    where, revision = (name, None) if is_local else _on_hub(name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(where, revision=revision, trust_remote_code=False)
    except OSError:
        raise
    except Exception as error:  # the tokenizers library raises no narrower class
        problem = f"has a tokenizer that can't be read ({first_line(error)})"
        raise UnusableModel(f"{name} {problem}. Copy or download it again.") from None
    # Without its files, transformers makes a tokenizer that knows no word.
    files = {"tokenizer.json", *tokenizer.vocab_files_names.values()}
    if tokenizer.is_fast and is_local and not any((folder / file).exists() for file in files):
        raise UnusableModel(f"{name} has no tokenizer.json. Copy or download it again.")
    return tokenizer


def load_network(model_class: Any, name: str, **options: Any) -> Any:
    """Calls `model_class.from_pretrained` with these options, for a folder or a name on the hub."""
    from safetensors import SafetensorError

    folder = check(name)
    if not Path(name).is_dir():
        _download(name, folder, "generation_config.json")
        _download_weights(name, folder)
    try:
        # By default the library fetches compiled kernels from the hub, and refuses a device that has none, as XLA.
        return model_class.from_pretrained(
            str(folder), weights_only=True, trust_remote_code=False, use_kernels=False, **options
        )
    except SafetensorError as error:
        raise UnusableModel(f"{name} has damaged weights ({first_line(error)}). Copy or download it again.") from None
    except Exception:
        _refuse_unreadable_pickles(name, folder)
        raise


def _download(name: str, snapshot: Path, file: str) -> bool:
    """Brings one file of a hub model into its snapshot in the hub's cache, and returns whether it is there."""
    from transformers.utils.hub import cached_file

    repository, _ = _on_hub(name)
    found = cached_file(repository, file, revision=snapshot.name, _raise_exceptions_for_missing_entries=False)
    return found is not None


def _download_weights(name: str, snapshot: Path) -> None:
    """Downloads the weights in the format that transformers prefers, with all their shards."""
    stated = _read_settings(snapshot / CONFIG).get("transformers_weights")
    candidates = [stated] if stated else _WEIGHTS
    found = next((file for file in candidates if _download(name, snapshot, file)), None)
    if found is None:
        raise OSError(f"neither model.safetensors nor pytorch_model.bin of {name} is cached or can be downloaded")
    if found.endswith(_INDEX_SUFFIX):
        _refuse_problems(name, snapshot)
        for shard in sorted(set(_read_settings(snapshot / found).get("weight_map", {}).values())):
            if not _download(name, snapshot, shard):
                raise OSError(f"{shard} of {name} is not cached and can't be downloaded")


def _refuse_unreadable_pickles(name: str, folder: Path) -> None:
    """Finds the `.bin` file that made loading fail, if one did. PyTorch's own message advises loading it unsafely."""
    import torch

    for file in weights_files(folder):
        if file.suffix != ".bin":
            continue
        try:
            torch.load(file, map_location="meta", weights_only=True)
        except pickle.UnpicklingError:
            raise UnusableModel(
                f"{name} has a {file.name} that is damaged, or holds more than tensors, and such a pickle can run "
                "code. Copy or download it again, or ask its author for model.safetensors."
            ) from None
        except Exception:  # a pickle that is cut short fails in many ways
            raise UnusableModel(f"{name} has a damaged {file.name}. Copy or download it again.") from None


def _read_settings(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def _refuse_problems(name: str, folder: Path) -> None:
    problem = next(_problems(folder), None)
    if problem:
        raise UnusableModel(f"{name} {problem}")


def _problems(folder: Path) -> Iterator[str]:
    """Yields what is unsafe or damaged in a model's settings files, as words that follow the model's name."""
    if (folder / "adapter_config.json").exists():
        yield "is an adapter, which loads another model. Merge the two, and save that."
    for file in _SETTINGS:
        if not (folder / file).exists():
            continue
        try:
            settings = _read_settings(folder / file)
            weights = [*dict(settings.get("weight_map", {})).values(), settings.get("transformers_weights")]
        except (OSError, ValueError, TypeError, RecursionError):
            yield f"has a damaged {file}. Copy or download it again."
            return
        suffix = ".bin" if file.startswith("pytorch_model") else ".safetensors"
        for shard in filter(None, weights):
            if PurePath(str(shard)).name != shard or not shard.endswith(suffix):
                yield f"names {shard!r} in {file}. Weights named there must be {suffix} files in the folder itself."
        for key, value in settings.items():
            if "_implementation" in key and "/" in str(value):  # transformers would fetch it from the hub
                yield f"asks for the code {value!r} in {file}. Remove {key}."
            names_files = key in ("vocab", "merges", "fast_tokenizer_files") or key.endswith(("_file", "_spm"))
            if names_files and _leads_outside(folder, value):
                yield f"points outside itself in {file}. Remove {key}."


def _leads_outside(folder: Path, value: object) -> bool:
    """Tells whether a setting names an existing file that is not directly in the folder."""
    values = value if isinstance(value, list) else [value]
    names = [name for name in values if isinstance(name, str)]
    # Published models often keep a path of their author's, such as /root/.cache/..., at which Path.exists would raise.
    return any(PurePath(name).name != name and os.path.exists(folder / name) for name in names)  # noqa: PTH110
