"""Text, tables and pictures. Views only read records, and import notebook libraries late."""
