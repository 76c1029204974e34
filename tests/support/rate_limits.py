"""The ways in which providers count requests. Each takes the time, and gives the seconds to wait or 0."""

import math
import threading
import time
from collections import deque


def bucket(per_minute, burst):
    state = {"level": burst, "at": None}

    def admit(now, amount=1):
        state["level"] = min(burst, state["level"] + (now - (state["at"] or now)) * per_minute / 60)
        state["at"] = now
        if state["level"] < amount:
            return (amount - state["level"]) * 60 / per_minute
        state["level"] -= amount
        return 0

    return admit


def sliding_window(per_minute, seconds):
    recent = deque()

    def admit(now, amount=1):
        while recent and recent[0][0] <= now - seconds:
            recent.popleft()
        if sum(each for _, each in recent) + amount > per_minute * seconds / 60:
            return recent[0][0] + seconds - now
        recent.append((now, amount))
        return 0

    return admit


def fixed_window(per_minute, seconds):
    state = {"window": None, "used": 0}

    def admit(now, amount=1):
        if state["window"] != now // seconds:
            state.update(window=now // seconds, used=0)
        if state["used"] + amount > per_minute * seconds / 60:
            return seconds - now % seconds
        state["used"] += amount
        return 0

    return admit


def kinds(per_minute):
    return {
        "a bucket of one second": bucket(per_minute, max(2, per_minute / 60)),
        "a bucket of one minute": bucket(per_minute, per_minute),
        "a sliding second": sliding_window(per_minute, max(1, 60 / per_minute)),
        "a sliding minute": sliding_window(per_minute, 60),
        "fixed ten seconds": fixed_window(per_minute, max(10, 60 / per_minute)),
        "fixed minutes": fixed_window(per_minute, 60),
    }


def limiting(server, admit, says_when=False, amount=lambda body: 1):
    """Makes an EchoServer keep a limit. Returns its log: each request's time, and whether it was let in."""
    log, lock = [], threading.Lock()

    def fault(body):
        with lock:
            wait = admit(now := time.monotonic(), amount(body))
            log.append((now, not wait))
        return (429, {"Retry-After": math.ceil(wait)} if says_when else {}, "Rate limit reached") if wait else None

    server.fault = fault
    return log
