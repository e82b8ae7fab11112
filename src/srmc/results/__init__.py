"""Read-only views of a finished run: `Fit`, its summary, plots, the report and the export to ArviZ."""
