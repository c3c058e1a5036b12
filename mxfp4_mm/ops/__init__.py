"""The public calls, and the torch.library operators behind them."""
