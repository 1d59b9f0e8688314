"""The real client, rules, packs and collector, under a seeded scheduler with a store and a transport that fail."""
