"""Locating and naming an error. A run imports this package only once a case has failed."""
