"""Decides who gets what is free when jobs are waiting: their order, their quotas, and the hold."""
