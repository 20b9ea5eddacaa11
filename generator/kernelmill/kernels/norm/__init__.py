"""Group norm and layer norm."""
