"""Talks to Docker's API and to buildx. No other package handles the differences between Docker's two image stores."""
