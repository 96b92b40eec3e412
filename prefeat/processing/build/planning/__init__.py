"""What a build has to do: from inputs and a store to the records that are left."""
