"""The learning tasks: multiclass, multilabel and regression."""
