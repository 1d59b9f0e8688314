"""Engines that run in an inference server and are reached over HTTP."""
