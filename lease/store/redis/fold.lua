-- Sums some rows of one day's usage under one subject. Returns the cursor to go on from, and how many rows are gone.
local usage, meta = unpack(KEYS)
local cursor, other, wanted = ARGV[1], ARGV[2], tonumber(ARGV[3])
evenIfFull()
local page, folded = redis.call('HSCAN', usage, cursor, 'COUNT', 500), 0
for i = 1, #page[2], 2 do
  local account = page[2][i]:sub(2)
  local sum = account:match('^[^ ]* ') .. other
  if folded < wanted and account ~= sum and redis.call('HEXISTS', usage, page[2][i]) == 1 then
    for _, kind in ipairs({'n', 't'}) do
      redis.call('HINCRBY', usage, kind .. sum, redis.call('HGET', usage, kind .. account) or 0)
      redis.call('HDEL', usage, kind .. account)
    end
    folded = folded + 1
  end
end
if folded > 0 then
  redis.call('HINCRBY', meta, 'folds', 1)
end
return {page[1], digits(folded)}
