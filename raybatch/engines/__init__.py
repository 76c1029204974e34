"""The engines, behind one contract: a Request in, a Result out. contract.py says what an engine's module declares."""
