"""What generates for the gateway: inference servers, or an engine in this process."""
