"""What runs on a serving machine. Imports neither TVM nor XGBoost."""
