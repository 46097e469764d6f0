"""A study in Optuna's database: the stored format, and sharing it among workers."""
