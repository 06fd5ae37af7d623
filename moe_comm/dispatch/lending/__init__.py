"""Lending copies of hot experts to idle ranks, for one call."""
