"""AsyncGRPOTrainer on the ledger. Timing chooses each step's samples, so each step records what it chose.

A conversation is a rollout, named after its prompt's place in the data. The rollout loop stores its turns as they come,
and its samples once its group is scored. After a crash the trainer learns again from the recorded steps while the loop
waits. The samples that were queued then go back into the queue, and the loop continues the other rollouts.
"""
