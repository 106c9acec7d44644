"""The estimators, and the functions that certify them."""
