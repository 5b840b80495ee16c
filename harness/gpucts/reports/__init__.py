"""The run record, JUnit and the report folder."""
