"""The collectives that users call directly, with torch.distributed's signatures."""
