"""All that uses torch's private names. It is imported at the first compile, where a failure can be
caught and another route taken.
"""
