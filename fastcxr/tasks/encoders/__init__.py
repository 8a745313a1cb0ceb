"""Label encoders, which convert table values to `y_true`, and predictions to table values."""
