"""The audit's records, advice and report. A front end takes the measurements."""
