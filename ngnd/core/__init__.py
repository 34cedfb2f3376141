"""Pure logic: fields, schedules, policies and messages. Time is always an argument."""
