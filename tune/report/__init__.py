"""From finished runs to a comparison, as tables, a CSV file and a page."""
