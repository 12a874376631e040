{
  local: *;
};
