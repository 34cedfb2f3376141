"""What is kept on disk: the history, and the ledger of claims."""
