"""Steptape beside the other tools that watch a PyTorch run: what each costs, and which bugs it locates."""
