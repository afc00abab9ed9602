"""Records PyTorch runs. docs/pytorch.md says what is recorded, and when a step begins and ends."""

from ._recording import Recording, record

__all__ = ["Recording", "record"]
