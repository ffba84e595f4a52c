"""The torch reference: what every kernel must compute, written for reading."""
