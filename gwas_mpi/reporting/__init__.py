"""Loci, diagnoses, figures and the page of `report`."""
