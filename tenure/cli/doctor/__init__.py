"""`tenure doctor`: whether this machine keeps Tenure's promises."""
