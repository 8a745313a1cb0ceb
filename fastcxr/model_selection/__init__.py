"""Cross-validation folds that keep each patient in one fold."""
