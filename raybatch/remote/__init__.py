"""Jobs on another cluster: packing them, submitting them, and following them by id."""
