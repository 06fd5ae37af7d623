"""Which rank holds which expert, and moving experts between ranks."""
