"""What `tropc profile` reports: operations, executed instructions, time and energy."""
