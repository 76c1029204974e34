"""Programs: many calls for an input row, as one coroutine on one replica. Start at runner.py.

    ProgramRunner --opens a row--> Program --request--> Caller --> the cache, an equal request or an engine

A Program is the user's function (user_program.py, whose child process runs llm.py) or a job's steps (steps/).
"""
