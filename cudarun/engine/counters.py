"""What an engine has done, and what it holds."""

from dataclasses import dataclass


@dataclass
class Counters:
    # Totals since the model was loaded.
    steps: int = 0
    requests: int = 0
    failed_requests: int = 0
    aborted_requests: int = 0
    prompt_tokens: int = 0  # once a request
    prefilled_tokens: int = 0  # computed, after a preemption too
    cached_tokens: int = 0  # found in the cache instead
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted
    preemptions: int = 0
    # The present state.
    waiting_sequences: int = 0
    running_sequences: int = 0
    held_pages: int = 0
    idle_pages: int = 0
    allocated_pages: int = 0
