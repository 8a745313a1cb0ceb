"""The functions behind the commands: train, predict, evaluate and the others."""
