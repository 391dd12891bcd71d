"""Looking inside snapshots and the journal, and bringing Kubernetes objects back."""
