"""Three engines behind one contract: a Request in, a Result out."""
