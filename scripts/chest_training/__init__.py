"""The steps of scripts/train_chest.py."""
