"""Finds the tensors in a user's checkpoints, whatever their names and nesting."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch

from ...errors import InvalidArgument
from .recipe import Key, key_of

_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".safetensors")  # Of the files to take from a directory.


def load(paths: Iterable[str]) -> dict[Key, torch.Tensor]:
    tensors = {}
    for path in map(Path, paths):
        found = {key: tensor for tensor in _tensors_at(path) if (key := key_of(tensor))}
        if not found:
            raise InvalidArgument(f"the checkpoint {str(path)!r} holds no tensor that can be read")
        tensors.update(found)
    return tensors


def _tensors_at(path: Path) -> Iterator[torch.Tensor]:
    if not path.is_dir():
        yield from _tensors_in(_read(path), set())
        return
    for file in sorted(path.iterdir()):
        if file.suffix in _SUFFIXES:
            try:
                yield from _tensors_in(_read(file), set())
            except InvalidArgument:  # Trainers keep their pickled arguments beside the weights.
                continue


def _read(path: Path) -> object:
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        cause = "it is no file of torch.save, or holds objects, which could run code. Save state_dict()s instead"
    except OSError as error:
        cause = error.strerror or str(error)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    raise InvalidArgument(f"cannot read the checkpoint {str(path)!r}: {cause}")


def _tensors_in(value: object, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value.detach()
    elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item, seen)
