"""The libraries that Tilewright is measured against, each behind `side.Side`."""
