"""Times on this machine, most of them beside peers. Run them on one that is otherwise idle."""
