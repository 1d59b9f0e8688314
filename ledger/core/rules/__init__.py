"""Deciding commands: each rule returns an answer or raises a refusal, and changes nothing."""
