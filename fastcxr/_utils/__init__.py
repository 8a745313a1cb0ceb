"""Validation, formatting, memory and progress utilities. From fastcxr, they import only the exceptions."""
