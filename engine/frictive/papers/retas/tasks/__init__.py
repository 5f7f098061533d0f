"""The tasks that attribution cases are made from: FinQA and Spider."""
